import gsyncinvoke

gsyncinvoke.attach(globals(), "kit")
