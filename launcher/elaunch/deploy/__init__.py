"""What a scheduler is given to run a job: Kubernetes manifests and sbatch scripts."""
