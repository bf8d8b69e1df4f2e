{{ config(materialized='incremental', unique_key='id') }}
SELECT * FROM {{ ref('purchases') }}
{% if is_incremental() %} WHERE id >= (SELECT max(id) FROM {{ this }}) {% endif %}
