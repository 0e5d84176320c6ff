# The newest ncclConfig_t. NCCL only ever appends to it, so every older one is a prefix.
cdef struct ncclConfig_t:
    size_t size
    unsigned int magic
    unsigned int version
    int blocking
    int cgaClusterSize
    int minCTAs
    int maxCTAs
    const char* netName
    int splitShare
    int trafficClass
    const char* commName
    int collnetEnable
    int CTAPolicy
    int shrinkShare
    int nvlsCTAs
    int nChannelsPerNetPeer
    int nvlinkCentricSched
    int graphUsageMode
    int numRmaCtx
    int maxP2pPeers
    int graphStreamOrdering
    int launchOrderImplicit
    int numRmaSig
    int rmaEagerInit
    int hostCftMode
    int nvlsHostMode

cdef class ConfigStruct:
    cdef ncclConfig_t own
    cdef char* memory  # `own`, or another library's struct
    cdef size_t size
    cdef readonly unsigned int version
    cdef object owner

    cdef char* place(self, field) except? NULL
