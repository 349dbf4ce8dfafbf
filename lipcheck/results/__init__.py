"""What `normalize`, `finetune` and `implicit` return."""
