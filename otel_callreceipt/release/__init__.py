"""Reading exported receipts and deciding from them."""
