apiVersion: v2
name: sharedpq
description: A relay whose backlog lives on S3 or NFS, so that it outlives its pods
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
