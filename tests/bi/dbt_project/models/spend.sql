{{ config(materialized='table', indexes=[{'columns': ['buyer_id'], 'unique': true}]) }}
SELECT buyer_id, sum(amount) AS total FROM {{ ref('purchases') }} GROUP BY buyer_id
