"""mctx on a model of tables, with our scaling of values."""

import jax
import jax.numpy as jnp
import mctx


def completed(tree, node):
    """Each action's q, over the range of the whole tree, worked out from mctx's own arrays."""
    every_q = tree.children_rewards + tree.children_discounts * tree.children_values
    tried, root = tree.children_visits > 0, tree.raw_values[0]
    spread = jnp.max(every_q, where=tried, initial=-jnp.inf).clip(min=root) - jnp.min(
        every_q, where=tried, initial=jnp.inf
    ).clip(max=root)
    q = mctx.qtransform_completed_by_mix_value(
        tree, node, value_scale=1.0, maxvisit_init=1.0, rescale_values=False
    ) / (1 + tree.children_visits[node].max())
    return q / jnp.maximum(spread, 0.01)


def gumbel_scaled(tree, node):
    return (50 + tree.children_visits[node].max()) * 0.1 * completed(tree, node)


def run(kind, roots, step, simulations, considered=16, legal=None):
    """`roots` are (states, logits, values), and `step` gives those, rewards and discounts."""

    def recurrent(_, key, actions, states):
        states, logits, values, rewards, discounts = step(states, actions)
        found = mctx.RecurrentFnOutput(
            reward=rewards, discount=discounts, prior_logits=logits, value=values
        )
        return found, states

    root = mctx.RootFnOutput(embedding=roots[0], prior_logits=roots[1], value=roots[2])
    arguments = (), jax.random.key(0), root, recurrent, simulations
    invalid = None if legal is None else ~legal
    if kind == "gumbel":
        options = {"max_num_considered_actions": considered, "gumbel_scale": 0.0}
        return mctx.gumbel_muzero_policy(*arguments, invalid, qtransform=gumbel_scaled, **options)
    return mctx.muzero_policy(*arguments, invalid, qtransform=completed, dirichlet_fraction=0.0)
