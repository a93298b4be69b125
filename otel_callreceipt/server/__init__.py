"""`callreceipt serve`: webhooks and OTLP in, receipts out. Only `app` and `run` need the extra `server`."""
