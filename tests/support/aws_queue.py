"""A new queue on a test's own LocalStack or moto, and a bucket that announces its objects there."""

import uuid

from tests.support.s3 import s3_client


class AwsQueue:
    def __init__(self, endpoint, *, fifo=False, **attributes):
        self.endpoint, self.name = endpoint, uuid.uuid4().hex
        self.sqs = s3_client(endpoint, "sqs")
        attributes |= {"FifoQueue": "true", "ContentBasedDeduplication": "true"} if fifo else {}
        self.url = self.sqs.create_queue(QueueName=self.name + ".fifo" * fifo, Attributes=attributes)["QueueUrl"]
        self.arn = self._attributes()["QueueArn"]

    def keys(self, type, **keys):
        return {"type": type, "queue_url": self.url, "options": {"endpoint_url": self.endpoint}} | keys

    def send(self, bodies, **fields):
        for start in range(0, len(bodies), 10):
            batch = bodies[start : start + 10]
            entries = [{"Id": str(n), "MessageBody": body.decode(), **fields} for n, body in enumerate(batch)]
            assert not self.sqs.send_message_batch(QueueUrl=self.url, Entries=entries).get("Failed")

    def counts(self):
        """Return how many messages are visible, and how many are not."""
        found = self._attributes()
        return int(found["ApproximateNumberOfMessages"]), int(found["ApproximateNumberOfMessagesNotVisible"])

    def is_empty(self):
        return self.counts() == (0, 0)

    def make_bucket(self, notifications=None, *, versioned=False):
        """The bucket has the queue's name. Unless `notifications` say otherwise, it tells the queue directly."""
        self.s3 = s3_client(self.endpoint)
        self.s3.create_bucket(Bucket=self.name)
        if versioned:
            self.s3.put_bucket_versioning(Bucket=self.name, VersioningConfiguration={"Status": "Enabled"})
        direct = {"QueueArn": self.arn, "Events": ["s3:ObjectCreated:*", "s3:ObjectRemoved:*"]}
        self.s3.put_bucket_notification_configuration(
            Bucket=self.name, NotificationConfiguration=notifications or {"QueueConfigurations": [direct]}
        )

    def upload(self, key, data, **fields):
        return self.s3.put_object(Bucket=self.name, Key=key, Body=data, **fields)

    def _attributes(self):
        return self.sqs.get_queue_attributes(QueueUrl=self.url, AttributeNames=["All"])["Attributes"]
