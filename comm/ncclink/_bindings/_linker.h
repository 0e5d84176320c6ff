#pragma once

#include <dlfcn.h>
#include <link.h>
#include <string.h>

static void *find_in_relocations(const struct link_map *map, ElfW(Addr) tables[DT_NUM],
                                 int start_tag, int size_tag, const char *name) {
    const ElfW(Rela) *entry = (const ElfW(Rela) *)tables[start_tag];
    const ElfW(Sym) *symbols = (const ElfW(Sym) *)tables[DT_SYMTAB];
    for (size_t left = tables[size_tag] / sizeof *entry; entry && left; left--, entry++) {
        size_t symbol = ELF64_R_SYM(entry->r_info);
        if (symbol && !strcmp((const char *)tables[DT_STRTAB] + symbols[symbol].st_name, name))
            return *(void **)(map->l_addr + entry->r_offset);
    }
    return NULL;
}

/* Where a loaded library's calls to `name` go, or NULL. dlsym would only say where they would go
 * if the library were loaded now. */
static void *bound_address(void *library, const char *name) {
    struct link_map *map;
    ElfW(Addr) tables[DT_NUM] = {0};
    if (dlinfo(library, RTLD_DI_LINKMAP, &map) != 0) return NULL;
    for (const ElfW(Dyn) *entry = map->l_ld; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag >= DT_NUM) continue;
        /* Some loaders leave these as offsets, and others make them addresses. */
        int is_size = entry->d_tag == DT_PLTRELSZ || entry->d_tag == DT_RELASZ;
        int is_offset = !is_size && entry->d_un.d_ptr < map->l_addr;
        tables[entry->d_tag] = entry->d_un.d_ptr + (is_offset ? map->l_addr : 0);
    }
    void *found = find_in_relocations(map, tables, DT_JMPREL, DT_PLTRELSZ, name);
    return found ? found : find_in_relocations(map, tables, DT_RELA, DT_RELASZ, name);
}
