from rocm_accel.system.bounded_cache import BoundedCache


def test_it_never_outgrows_its_limit_and_holds_the_latest_entry():
    cache = BoundedCache(3)
    for key in range(10):
        assert cache.keep(key, -key) == cache[key] == -key
        assert len(cache) <= 3
