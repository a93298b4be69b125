"""One module or package a runtime or provider. Each only translates into events."""
