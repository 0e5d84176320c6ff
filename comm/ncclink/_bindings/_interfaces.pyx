"""This machine's network interfaces."""


cdef extern from "<netdb.h>":
    enum:
        AF_INET, AF_INET6, NI_MAXHOST, NI_NUMERICHOST
    cdef struct sockaddr:
        int sa_family
    int getnameinfo(const sockaddr*, unsigned, char*, unsigned, char*, unsigned, int)

cdef extern from "<net/if.h>":
    enum:
        IFF_RUNNING

cdef extern from "<ifaddrs.h>":
    cdef struct ifaddrs:
        ifaddrs* ifa_next
        char* ifa_name
        unsigned ifa_flags
        sockaddr* ifa_addr
    int getifaddrs(ifaddrs**)
    void freeifaddrs(ifaddrs*)

cdef enum:
    LONGEST_ADDRESS = 28


def running_interfaces() -> list[tuple[str, str]]:
    """Each name and IP address, in the order in which NCCL sees them."""
    cdef ifaddrs* first = NULL
    cdef char host[NI_MAXHOST]
    found = []
    getifaddrs(&first)
    cdef ifaddrs* each = first
    while each != NULL:
        if each.ifa_flags & IFF_RUNNING and each.ifa_addr != NULL:
            if each.ifa_addr.sa_family in (AF_INET, AF_INET6) and not getnameinfo(
                each.ifa_addr, LONGEST_ADDRESS, host, NI_MAXHOST, NULL, 0, NI_NUMERICHOST
            ):
                found.append((each.ifa_name.decode("utf-8", "replace"), host.decode()))
        each = each.ifa_next
    freeifaddrs(first)
    return found
