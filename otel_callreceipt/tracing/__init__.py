"""Calls as spans: recording them, assembling their receipts and exporting both."""
