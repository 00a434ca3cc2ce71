"""The processor time of one way to read from S3, in a fresh process: `s3_clients.py KIND BUCKET KEY`."""

import os
import sys
import time


def ours(bucket, key):
    from snapstore.backends.s3 import S3Backend

    backend = S3Backend(f"s3://{bucket}")
    return lambda length: backend.get(key, 0, length)


def boto3_client(bucket, key):
    """Without the checks that a store has no use for. Where awscrt is installed, it signs."""
    import boto3
    from botocore.config import Config

    config = Config(parameter_validation=False, response_checksum_validation="when_required")
    client = boto3.client("s3", config=config)
    return lambda length: client.get_object(Bucket=bucket, Key=key, Range=f"bytes=0-{length - 1}")[
        "Body"
    ].read()


def botocore_signer(bucket, key):
    import botocore.session
    import urllib3
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest

    credentials = botocore.session.get_session().get_credentials()
    url = f"{os.environ['AWS_ENDPOINT_URL']}/{bucket}/{key}"
    pool = urllib3.connection_from_url(url)

    def read(length):
        request = AWSRequest("GET", url, {"Range": f"bytes=0-{length - 1}"})
        S3SigV4Auth(credentials.get_frozen_credentials(), "s3", "us-east-1").add_auth(request)
        return pool.urlopen("GET", f"/{bucket}/{key}", headers=dict(request.headers)).data

    return read


def main():
    """Print the seconds to import, connect and read once; then those for each small and each large read."""
    started = time.process_time()
    read = globals()[sys.argv[1]](*sys.argv[2:])
    read(1)
    print(time.process_time() - started)
    for length, count in ((4096, 300), (2 << 20, 50)):
        started = time.process_time()
        if any(len(read(length)) != length for _ in range(count)):
            sys.exit("a read was short")
        print((time.process_time() - started) / count)


if __name__ == "__main__":
    main()
