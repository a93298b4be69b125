"""Creates the board and the trigger that are beside this file. Send some calls first, so that their columns exist.

HONEYCOMB_API_KEY=... python collector/honeycomb/install.py https://api.honeycomb.io/DATASET
"""

import json
import sys
from pathlib import Path

from otel_callreceipt.core.errors import InputError
from otel_callreceipt.release.backends.honeycomb import connect


def install(url):
    client, dataset = connect(url)
    board, trigger = (json.loads(Path(__file__).with_name(name).read_text()) for name in ("board.json", "trigger.json"))

    def create_board():
        panels = []
        for panel in board.pop("queries"):
            query_id = client.json(f"/1/queries/{dataset}", panel.pop("query"))["id"]
            annotation = client.json(f"/1/query_annotations/{dataset}", panel | {"query_id": query_id})
            details = {"query_id": query_id, "query_annotation_id": annotation["id"], "query_style": "combo"}
            panels.append({"type": "query", "query_panel": details})
        return board | {"type": "flexible", "layout_generation": "auto", "panels": panels}

    for path, name, body in (
        ("/1/boards", board["name"], create_board),
        (f"/1/triggers/{dataset}", trigger["name"], lambda: trigger),
    ):
        if any(existing["name"] == name for existing in client.json(path)):
            print(f"{name}: exists, and is left as it is")
        else:
            client.json(path, body())
            print(f"{name}: created")


if __name__ == "__main__":
    try:
        if len(sys.argv) != 2:
            raise InputError(__doc__)
        install(sys.argv[1])
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
