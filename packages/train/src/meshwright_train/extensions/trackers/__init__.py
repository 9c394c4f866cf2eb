"""Experiment trackers: TensorBoard, MLflow, and Weights & Biases. A resumed run goes on in the same run of each.

A service's outage never ends a run, and a run that was deleted there is followed by a new one. A tracker's library is
imported only when it is initialized.
"""

from meshwright_train.extensions.trackers.mlflow import MLflow
from meshwright_train.extensions.trackers.tensorboard import TensorBoard
from meshwright_train.extensions.trackers.wandb import WandB

__all__ = ["MLflow", "TensorBoard", "WandB"]
