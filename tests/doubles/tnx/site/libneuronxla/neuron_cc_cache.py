"""The double has no cache."""


class CacheUrl:
    @staticmethod
    def get_cache_url():
        return None


def create_compile_cache(url):
    return None
