"""Checkpoints under an S3 prefix. Credentials, region, endpoint and retries come from AWS's usual settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from neuron_loader.checkpoint.local import TEMPLATE_FOLDER
from neuron_loader.checkpoint.remote import READ_SIZE, RemoteFile, Response, Transient
from neuron_loader.checkpoint.types import Place, Repository
from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.paths import is_inside

_CONNECTIONS = 32


def split_url(url: str) -> tuple[str, str]:
    """The bucket, and the prefix without slashes at its ends."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    if not bucket:
        raise InputError(f"{url} names no bucket.", "Write it like s3://bucket/prefix.")
    return bucket, prefix.strip("/")


def client() -> Any:
    try:
        import boto3
        from botocore.config import Config
    except ImportError as error:
        raise InputError("s3:// needs boto3, which is not installed.", "Run `pip install boto3`.") from error
    with explaining_s3_errors("S3"):
        return boto3.session.Session().client("s3", config=Config(max_pool_connections=_CONNECTIONS))


@contextmanager
def explaining_s3_errors(url: str) -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        if code in ("NoSuchBucket", "NoSuchKey", "404"):
            raise InputError(f"{url} was not found ({code}).", "Check the bucket, the prefix and the region.") from None
        remedy = "Check that your AWS credentials are current, and allow s3:ListBucket and this use of its objects."
        kind = InputError if _status(error) < 500 else NeuronLoaderError
        raise kind(f"S3 refused {url}: {code}.", remedy) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise NeuronLoaderError(
            f"{url} cannot be reached: {type(error).__name__}.", "Check the network, the region and AWS_ENDPOINT_URL."
        ) from None
    except exceptions.BotoCoreError as error:
        raise InputError(f"{url}: {error}.", "Check AWS_PROFILE or your keys, or run `aws configure`.") from None


class S3Prefix(Repository):
    def __init__(self, url: str) -> None:
        self._bucket, prefix = split_url(url)
        self._prefix = f"{prefix}/" if prefix else ""
        self._client = client()
        self.name = f"s3://{self._bucket}/{prefix}".rstrip("/")
        self._objects = self._list(self._prefix) | self._list(f"{self._prefix}{TEMPLATE_FOLDER}/")
        self.names = frozenset(filter(is_inside, self._objects))
        if not self.names:
            raise InputError(f"{self.name} holds no objects.", "Give the prefix under which config.json lies.")

    def place(self, name: str) -> Place:
        return _S3Object(self._client, self._bucket, self._objects[name])

    def _list(self, prefix: str) -> dict[str, dict[str, Any]]:
        with explaining_s3_errors(self.name):
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=prefix, Delimiter="/"
            )
            return {each["Key"].removeprefix(self._prefix): each for page in pages for each in page.get("Contents", [])}


class _S3Object(RemoteFile):
    def __init__(self, s3: Any, bucket: str, listed: dict[str, Any]) -> None:
        name = f"s3://{bucket}/{listed['Key']}"
        super().__init__(name, f"{name} {listed['ETag']}", listed["Size"])
        self._client = s3
        self._request = {"Bucket": bucket, "Key": listed["Key"], "IfMatch": listed["ETag"]}

    @contextmanager
    def request(self, first: int, last: int) -> Iterator[Response]:
        import urllib3
        from botocore import exceptions

        broken = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
        with explaining_s3_errors(self.name):
            try:
                reply = self._client.get_object(**self._request, Range=f"bytes={first}-{last}")
                try:
                    versions = {"s3": reply["ETag"]} if "ETag" in reply else {}
                    body = reply["Body"].iter_chunks(READ_SIZE)
                    yield Response(reply.get("ContentRange"), reply.get("ContentLength"), versions, body)
                finally:
                    reply["Body"].close()
            except (*broken, urllib3.exceptions.HTTPError) as error:
                raise Transient(type(error).__name__) from None
            except exceptions.ClientError as error:
                if _status(error) in (404, 412, 416):
                    raise self._changed("was replaced or deleted while it was being read") from None
                if _status(error) >= 500 or _status(error) == 429:
                    raise Transient(f"S3 answered {_status(error)}") from None
                raise


def _status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
