"""The folder of the operator library, built from `comm/native`."""
