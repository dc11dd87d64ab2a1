from tests.support import pool_fixtures

config, open_pool, pool = pool_fixtures.config, pool_fixtures.open_pool, pool_fixtures.pool
