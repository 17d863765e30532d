# LocalStack's S3 and SQS in Docker, with the bucket `sharedpq`. run.py gives the same without Docker.
#
#   docker compose -f localstack/compose.yaml up --wait
#   export AWS_ENDPOINT_URL=http://127.0.0.1:4566 AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test
name: sharedpq
services:
  localstack:
    image: localstack/localstack:4.13.1
    ports:
      - "127.0.0.1:4566:4566"
    environment:
      SERVICES: s3,sqs
      DISABLE_EVENTS: "1"
    healthcheck:
      # Makes the bucket, so that healthy means usable. In us-east-1 making it again is no error.
      test: ["CMD", "curl", "-fsS", "-X", "PUT", "http://127.0.0.1:4566/sharedpq"]
      interval: 5s
      retries: 24
