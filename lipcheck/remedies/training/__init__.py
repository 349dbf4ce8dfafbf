"""What `finetune` trains on, what it keeps, and how the result is proved."""
