"""The objects that a bucket announces on an SQS queue."""
