// All there is to our libcuda.so.1 and libnvidia-ml.so.1. They only take up those names; the
// preloaded library answers for any handle in which it finds this mark.
extern "C" [[gnu::visibility("default")]] void vramgov_dryrun_stand_in() {}
