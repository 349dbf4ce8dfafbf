"""`lipcheck.yaml`. YAML and pydantic are imported only once there is a file to read."""

from lipcheck.config.jobs import FILE_NAME, NAMES, REQUIREMENTS, ModelJob, entries_of, plain_job, plan_jobs

__all__ = ["FILE_NAME", "NAMES", "REQUIREMENTS", "ModelJob", "entries_of", "plain_job", "plan_jobs"]
