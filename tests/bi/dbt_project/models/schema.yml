models:
  - name: spend
    description: What each buyer has spent
    columns:
      - name: buyer_id
        description: The buyer
        data_tests: [unique, not_null]
