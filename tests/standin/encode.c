/* Stand-in for libnvidia-encode.so.1, which the wheel needs even to decode. */
#include <stdint.h>

#include "standin.h"

/* The wheel picks one of its three native modules by this number (major * 16 + minor). */
int NvEncodeAPIGetMaxSupportedVersion(uint32_t *version) {
    *version = standin_setting("STANDIN_API_VERSION", 13 * 16);
    return 0;
}
