"""What is known of each endpoint and its models."""
