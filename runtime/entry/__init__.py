"""The fast entry: teaches native code each form of call that the general path has accepted."""
