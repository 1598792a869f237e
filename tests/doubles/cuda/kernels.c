/* The fake driver's modules and launches. src/ runs the kernels. */
#include "driver.h"

/* Neither kind of handle is ever freed, so that a use after the module's end can be refused. */
typedef struct module {
    struct module *next;
    const char *source;
    context *owner;
    uint64_t owner_id; /* 0 once it is unloaded. */
    char *state;
    size_t state_len;
} module;
typedef struct { module *of; char name[64]; } function;

static module *_Atomic modules;

static int is_usable(const module *m) { return m && m->owner == current() && m->owner_id == m->owner->id; }

/* The word that ends `spin_until_set`, which stands for any kernel of an application's. With several blocks, it fills the GPU. */
static _Atomic int *_Atomic spinner;
static _Atomic unsigned spinner_blocks;
bool is_spinning(void) { return spinner && !*spinner; }
bool is_full(void) { return spinner_blocks > 1 && is_spinning(); }

/* The real driver waits here for every kernel of the context. */
int cuModuleLoadData(module **out, const char *source) {
    if (!current()) return INVALID_CONTEXT;
    while (is_spinning()) usleep(1000);
    if (refuses(__func__)) return NOT_SUPPORTED;
    module *m = *out = malloc(sizeof *m);
    *m = (module){.next = modules, .source = source, .owner = current(), .owner_id = current()->id};
    const char *state = strstr(source, "putlane_state[");
    if (state) m->state = calloc(1, m->state_len = atol(strchr(state, '[') + 1));
    while (!atomic_compare_exchange_weak(&modules, &m->next, m)) {}
    return OK;
}
/* The real driver may crash on a module that has gone with its context. */
int cuModuleUnload(module *m) { return is_usable(m) ? m->owner_id = 0 : (abort(), 0), OK; }

int cuModuleGetGlobal_v2(char **at, size_t *len, module *m, const char *name) {
    return is_usable(m) && m->state && !strcmp(name, "putlane_state") ? (*at = m->state, *len = m->state_len, OK) : INVALID_VALUE;
}
char *state_of_module(address at, size_t len) {
    module *m = modules;
    while (m && !(at == (address)m->state && len <= m->state_len)) m = m->next;
    return is_usable(m) ? m->state : NULL;
}

int cuModuleGetFunction(function **out, module *m, const char *name) {
    char entry[80];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    if (!is_usable(m) || !strstr(m->source, entry)) return INVALID_VALUE;
    (*out = malloc(sizeof **out))->of = m;
    return snprintf((*out)->name, sizeof (*out)->name, "%s", name), OK;
}

/* Like a real kernel, it cannot reach host memory that is not pinned. PCI carries no atomic writes. */
bool area_for_kernel(const function *f, address at, area *out) {
    const module *m = f->of;
    if (at - (address)m->state < m->state_len)
        return *out = (area){.base = (address)m->state, .len = m->state_len, .bytes = m->state}, true;
    allocation *a = find(at);
    if (!a || !reach_from(m->owner, at, 1)) return false;
    bool is_on_other_gpu = !a->is_pinned && a->device != m->owner->device;
    *out = (area){
        .base = a->base, .len = a->len, .bytes = a->shadow, .leaves_gpu = a->is_pinned || is_on_other_gpu,
        .has_atomics = is_on_other_gpu && link_is("nvlink"), .loses_writes = is_on_other_gpu && link_is("lossy"),
        .is_watched = !a->is_pinned && getenv("FAKE_CUDA_WATCH"),
    };
    return true;
}

int cuLaunchKernel(function *f, unsigned blocks, unsigned rows, unsigned layers, unsigned threads, unsigned y, unsigned z,
                   unsigned shared, stream *s, void **arguments) {
    if (!f || !is_usable(f->of) || !s || !blocks || rows * layers * y * z != 1 || shared || refuses(__func__))
        return INVALID_VALUE;
    if (is_faulty()) return OK;
    if (!strcmp(f->name, "spin_until_set")) {
        spinner_blocks = blocks;
        return atomic_store(&spinner, *(_Atomic int **)arguments[0]), OK;
    }
    launch *kernel = begin_launch ? begin_launch(f, f->name, blocks, threads, arguments[0]) : NULL;
    int status = kernel ? enqueue(s, (copy){.kernel = kernel}) : INVALID_VALUE;
    /* The users of the copy kernel and of a gate only watch memory, and so would never have them run. */
    if (!status && s->is_urgent) advance(s);
    return status;
}
