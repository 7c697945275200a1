"""One call: its arguments, checked against the signature, and run on a device."""
