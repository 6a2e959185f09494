"""Generates Kubernetes manifests and sbatch scripts for a job."""
