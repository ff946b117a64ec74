"""The only code that reads or commits Lance tables."""
