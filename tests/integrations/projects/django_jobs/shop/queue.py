from gsyncinvoke.tasks import TaskQueue

tasks = TaskQueue("django://", job_workers=1)
