"""A planned function is traced again whenever `jax.jit` would be, and searched for less often."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.api.steps import W, X, search
from tests.helpers import assert_same, mesh_of

SCALE = jax.make_user_context(default_value=1.0)


def noisy(x):
    key = jax.random.key(0)
    noise = jax.random.normal(key, x.shape) + jax.random.gumbel(key, x.shape)
    return SCALE.value * x + noise + jnp.zeros(())


@pytest.fixture
def settings():
    before = dict(jax.config.values)
    yield
    for name, value in before.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)


@pytest.mark.slow
def test_any_sequence_of_settings_gives_what_the_function_gives(settings):
    choices = {
        "jax_random_seed_offset": (0, 7),
        "jax_high_dynamic_range_gumbel": (False, True),
        "jax_threefry_partitionable": (True, False),
        "jax_enable_x64": (False, True),
    }
    generator = np.random.default_rng(0)
    step = search(noisy, mesh_of(8))
    for _ in range(10):
        name = generator.choice(list(choices))
        jax.config.update(name, choices[name][generator.integers(2)])
        with SCALE(float(generator.integers(1, 3))):
            assert_same(step(X), noisy(X))


def test_other_constants_need_no_search_and_another_program_does(searches):
    step = search(lambda x: x * SCALE.value if SCALE.value else x @ W, mesh_of(8))
    for scale in (1.0, 2.0, 1.0):
        with SCALE(scale):
            assert_same(step(X), scale * X)
    assert searches.call_count == 1
    with SCALE(0.0):
        assert_same(step(X), X @ W)
    assert searches.call_count == 2


def test_the_mesh_that_is_set_makes_no_difference():
    step = search(jnp.sin, mesh_of(8))
    with jax.set_mesh(mesh_of(8)):
        inside = step.plan(X)
    assert step.plan(X) is inside


@pytest.mark.slow
@pytest.mark.parametrize("clear", [lambda step: jax.clear_caches(), lambda s: s.clear_cache()])
def test_clearing_forgets_the_trace_and_frees_the_plan(clear):
    factor = [1.0]
    step = search(lambda x: x * factor[0], mesh_of(8))
    step(X)
    plan, factor[0] = weakref.ref(step.plan(X)), 2.0
    assert_same(step(X), X)
    clear(step)
    gc.collect()
    assert plan() is None
    assert_same(step(X), 2 * X)


def test_a_planned_function_holds_no_argument():
    step, x = search(jnp.sin, mesh_of(8)), jnp.array(X)
    step(x), step.lower(x).compile()(x)
    held = weakref.ref(x)
    del x
    gc.collect()
    assert held() is None
