"""What carries a vendor SDK's requests, for any provider that speaks HTTP."""
