# Places test calls and deploys only if their receipts allow it. Copy it to .github/workflows/.
#
# Honeycomb's free plan cannot be queried through its API. So each span goes both to Honeycomb, where people
# look at it, and to a file, which the gate reads.
name: Deploy

on:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      CALLRECEIPT_FILE: calls.jsonl
      CALLRECEIPT_RUN_ID: ${{ github.run_id }}-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install -r requirements.txt # your agent's, with otel-callreceipt among them

      - name: Place test calls
        env:
          OTEL_SERVICE_NAME: voice-agent-ci
          OTEL_EXPORTER_OTLP_ENDPOINT: https://api.honeycomb.io
          OTEL_EXPORTER_OTLP_HEADERS: x-honeycomb-team=${{ secrets.HONEYCOMB_INGEST_KEY }}
        run: python examples/place_test_calls.py call-ids.txt

      - name: Gate
        if: ${{ !cancelled() }} # also after a crash, to say which calls left no receipt
        run: >-
          callreceipt gate "$CALLRECEIPT_FILE" --calls call-ids.txt
          --markdown "$GITHUB_STEP_SUMMARY" --junit gate.xml

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: receipts-${{ github.run_attempt }}
          path: |
            calls.jsonl
            gate.xml

  deploy:
    needs: gate
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - run: ./deploy.sh # yours
