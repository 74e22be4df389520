"""A user's own term in the loss of M, and of a V that learns with it."""

from torch import Tensor

from worldmodels.config import trust
from worldmodels.config.model_sections import RnnTraining
from worldmodels.errors import WorldModelsError
from worldmodels.models.memory import Memory
from worldmodels.models.memory_loss import Batch


def own_loss(settings: RnnTraining, memory: Memory, batch: Batch) -> Tensor | float:
    """The caller has checked that `settings.loss_term` is trusted."""
    if not (name := settings.loss_term):
        return 0.0
    if batch.state is None:
        batch = batch._replace(state=memory.initial(len(batch.z)))
    term = trust.find(name)(memory, batch, **settings.loss_term_kwargs)
    if not isinstance(term, Tensor) or term.ndim:
        found = f"the shape {list(term.shape)}" if isinstance(term, Tensor) else repr(term)
        raise WorldModelsError(f"{name} must return a tensor of one number, not {found:.80}.")
    if not term.requires_grad and term != 0:
        raise WorldModelsError(f"{name} would teach nothing: its result has no gradient.")
    return term
