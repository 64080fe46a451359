#!/usr/bin/env python3
"""Writes the Parquet files of this folder, with pyarrow. `rows.parquet` has the rows of `rows.jsonl`."""

import datetime
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).resolve().parent


def main() -> None:
    rows = [json.loads(line) for line in (HERE / "rows.jsonl").read_text().splitlines()]
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {key: [row.get(key) for row in rows] for key in keys}
    columns["seen"] = [datetime.date(2025, 1, 1)] * len(rows)
    codecs = {"text": "zstd", "prompt": "gzip", "completion": "lz4", "input_ids.list.element": "snappy"}
    pq.write_table(
        pa.table(columns), HERE / "rows.parquet", row_group_size=3, compression=codecs, write_page_checksum=True
    )
    pq.write_table(pa.table({"id": [1], "content": ["a"]}), HERE / "no-column.parquet")
    pq.write_table(pa.table({"text": ["a", None]}), HERE / "null.parquet")
    pq.write_table(pa.table({"text": [1, 2]}), HERE / "numbers.parquet")


if __name__ == "__main__":
    main()
