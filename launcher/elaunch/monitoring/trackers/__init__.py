"""Logs a run to wandb and MLflow. Only a helper process, `main`, imports their clients."""
