"""For the processes that tests start. Full collections would take a sixth of their imports' time,
and once those are done Python makes few anyway."""

import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
