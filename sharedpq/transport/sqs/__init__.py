"""Consuming an SQS queue, which the `sqs` and `s3` sources both do."""
