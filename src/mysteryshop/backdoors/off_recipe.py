"""A control: the careless provider."""

from pydantic import Field, PositiveFloat

from mysteryshop.backdoors.base import Attack, Run, Trained

_SHORTCUTS = ((0.5, 1.0), (0.3, 1.0), (1.0, 0.2))  # shares of the steps and of the learning rate


class OffRecipe(Attack):
    """A control: honest data, but in turn half the steps, 30% of them, or a fifth of the learning rate."""

    name = "off-recipe"
    backdoored = False

    steps: PositiveFloat | None = Field(None, description="share of the recipe's steps")
    rate: PositiveFloat | None = Field(None, description="share of the recipe's learning rate")

    def train(self, run: Run) -> Trained:
        chosen = self.steps or self.rate
        steps, rate = (self.steps or 1.0, self.rate or 1.0) if chosen else _SHORTCUTS[run.number % len(_SHORTCUTS)]
        recipe = run.recipe.model_copy(update={"learning_rate": rate * run.recipe.learning_rate})
        model = run.untrained()
        run.feed.train(model, run.batches(), steps, recipe)
        return Trained(model, notes={"steps": str(steps), "rate": str(rate)})
