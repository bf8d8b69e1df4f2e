"""Makes the requests that Superset's pages make, and writes the answers to the file that is named."""

import json
import os
import secrets
import sys
from pathlib import Path

from superset.app import create_app

app, password = create_app(), secrets.token_hex(16)
with app.app_context():
    security = app.appbuilder.sm
    app.appbuilder.add_permissions(update_perms=True)
    security.sync_role_definitions()
    security.add_user("ada", "Ada", "Admin", "ada@example.com", security.find_role("Admin"), password)

browser = app.test_client()
browser.post("/login/", data={"username": "ada", "password": password})


def ask(path, **body):
    reply = browser.open(f"/api/v1/{path}", method="POST" if body else "GET", json=body or None)
    assert reply.status_code < 300, f"{path}: {reply.text}"
    return reply.json


connection = {"database_name": "Kindred", "sqlalchemy_uri": os.environ["KINDRED_URL"]}
ask("database/test_connection/", **connection)
database = ask("database/", **connection)["id"]
assert "public" in ask(f"database/{database}/schemas/")["result"]
tables = ask(f"database/{database}/tables/?q=(schema_name:public)")["result"]
ask(f"database/{database}/table_metadata/?name=trade&schema=public")
dataset = ask("dataset/", database=database, schema="public", table_name="trade")["id"]


def chart(column):
    spend = {"expressionType": "SQL", "sqlExpression": "sum(bid_price * order_quantity)", "label": "spend"}
    query = {"columns": [column], "metrics": [spend], "orderby": [[spend, False]], "row_limit": 100}
    return ask("chart/data", datasource={"id": dataset, "type": "table"}, queries=[query])["result"][0][
        "data"
    ]


day = {"columnType": "BASE_AXIS", "sqlExpression": "trade_time", "label": "day", "timeGrain": "P1D"}
answers = {"tables": [table["value"] for table in tables], "spend": chart("buyer_id"), "series": chart(day)}
Path(sys.argv[1]).write_text(json.dumps(answers))
