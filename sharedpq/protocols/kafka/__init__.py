"""Kafka, through librdkafka. Its calls block, so each client is used from a thread."""
