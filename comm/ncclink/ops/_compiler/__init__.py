"""What makes a compiled graph communicate exactly as eager code does."""
