"""Proves that the tests see each wait for a stream and each hold on memory in the product."""
