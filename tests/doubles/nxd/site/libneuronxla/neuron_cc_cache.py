"""The SDK's cache of compiled graphs, as far as optimum-neuron extends it to the hub."""

import hashlib
import json
import os
import shutil
from typing import NamedTuple

import neuronxcc


class CacheUrl(NamedTuple):
    url: str

    @classmethod
    def get_cache_url(cls, cache_dir=None):
        return cls(cache_dir or os.environ["NEURON_COMPILE_CACHE_URL"])

    def is_s3(self):
        return False


class CompileCache:
    def __init__(self, cache_url):
        self.cache_url, self.cache_path = cache_url, cache_url.url

    @staticmethod
    def get_compiler_flags_hash(compiler_flags):
        return hashlib.md5(json.dumps(compiler_flags).encode()).hexdigest()[:8]

    def folder_of(self, graph_hash, flags):
        key = f"MODULE_{graph_hash}+{CompileCache.get_compiler_flags_hash(flags)}"
        return f"{self.cache_path}/neuronxcc-{neuronxcc.__version__}/{key}"


class CompileCacheFs(CompileCache):
    exists = staticmethod(os.path.exists)
    download_file = staticmethod(shutil.copyfile)


class CompileCacheS3(CompileCache):
    pass


def create_compile_cache(cache_url):
    return CompileCacheFs(cache_url)
