kindred:
  target: main
  outputs:
    main:
      type: postgres
      host: 127.0.0.1
      port: "{{ env_var('PGPORT') | as_number }}"
      user: kindred
      password: "{{ env_var('PGPASSWORD') }}"
      dbname: kindred
      schema: analytics
      threads: 4
