// Its object holds the code of the inline functions in precompiled.hpp.
