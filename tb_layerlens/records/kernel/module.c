/* The kernel's face in Python: see _kernel.pyi. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

#define CAPSULE "layerlens.batch"
/* Between a weight and its update stand its gradients. */
#define MOST_BETWEEN 3

/* The fields of `Task` in measurement.py, and how many a `Summary` has. */
enum { ARRAY, UNIT_AXIS, MASK, MORE_ZEROS, FLAGS, MINUS, TASK_FIELDS };
#define SUMMARY_FIELDS 4

typedef struct Job {
    Py_buffer values, minus;
    Tensor tensor;       /* Without values if the task is not for this kernel, or is a summary. */
    Digest digest;
    struct Job *partner; /* A change of this tensor, measured while each block is in the cache. */
    int is_partner;
    Result result;
} Job;

typedef struct {
    Py_buffer points, spread_points;
    PyThread_type_lock lock;
    Py_ssize_t count, next;
    Job *jobs;
} Batch;

static int open_floats(PyObject *array, Py_buffer *view) {
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) {
        PyErr_Clear();
        return 0;
    }
    const int is_typed = strspn(view->format, "f") == 1 && view->itemsize == sizeof(float);
    return view->len && is_typed && (uintptr_t)view->buf % sizeof(float) == 0;
}

/* Returns 0 at an error, like `open_job`. */
static int open_summary(PyObject *task, Job *job) {
    PyObject *vector;
    long long more_zeros, flags;
    double divisor;
    if (!PyArg_ParseTuple(task, "OLLd", &vector, &more_zeros, &flags, &divisor)) return 0;
    job->result.row.flags = flags;
    if (more_zeros || !open_floats(vector, &job->values)) return 1;
    const size_t length = job->values.len / sizeof(float);
    job->digest = digest_in(job->values.buf, length, divisor, &job->result.row);
    if (job->digest.units && !(job->result.shares = PyMem_Malloc(3 * job->digest.units)))
        return PyErr_NoMemory(), 0;
    return 1;
}

/* Returns 0 at an error. */
static int open_job(PyObject *task, Job *job) {
    if (PyTuple_Check(task) && PyTuple_GET_SIZE(task) == SUMMARY_FIELDS)
        return open_summary(task, job);
    if (!PyTuple_Check(task) || PyTuple_GET_SIZE(task) != TASK_FIELDS)
        return PyErr_SetString(PyExc_TypeError, "the kernel was compiled for other tasks"), 0;
    PyObject *axis = PyTuple_GET_ITEM(task, UNIT_AXIS), *minus = PyTuple_GET_ITEM(task, MINUS);
    job->result.row.flags = PyLong_AsLong(PyTuple_GET_ITEM(task, FLAGS));
    const int is_plain = PyTuple_GET_ITEM(task, MASK) == Py_None &&
                         !PyLong_AsLongLong(PyTuple_GET_ITEM(task, MORE_ZEROS)) &&
                         (axis == Py_None || minus == Py_None);
    const long unit_axis = axis == Py_None ? 0 : PyLong_AsLong(axis);
    if (PyErr_Occurred()) return 0;
    const Py_buffer *view = &job->values;
    if (!is_plain || !open_floats(PyTuple_GET_ITEM(task, ARRAY), &job->values)) return 1;
    if (minus != Py_None && !(open_floats(minus, &job->minus) && job->minus.len == view->len))
        return 1;

    Tensor tensor = {view->buf, job->minus.buf, view->len / sizeof(float), 0, 1, 0};
    if (axis != Py_None && view->ndim >= 2) {
        const long place = unit_axis < 0 ? unit_axis + view->ndim : unit_axis;
        if (place < 0 || place >= view->ndim) return 1;
        const size_t units = view->shape[place];
        for (long later = place + 1; later < view->ndim; later++) tensor.run *= view->shape[later];
        if (tensor.count / units > INT32_MAX) return 1;
        tensor.units = units <= MOST_UNITS ? units : 0;
        tensor.examples = view->shape[0];
    }
    if (tensor.units && !(job->result.shares = PyMem_Malloc(3 * tensor.units)))
        return PyErr_NoMemory(), 0;
    job->tensor = tensor;
    return 1;
}

static void find_partner(Job *jobs, Py_ssize_t at) {
    const Tensor *change = &jobs[at].tensor;
    for (Py_ssize_t other = at - 1; change->minus && other >= GREATER(at - 1 - MOST_BETWEEN, 0);
         other--) {
        const Tensor *old = &jobs[other].tensor;
        if (old->values == change->minus && old->count == change->count && !old->minus &&
            !jobs[other].partner) {
            jobs[other].partner = jobs + at;
            jobs[at].is_partner = 1;
            return;
        }
    }
}

static void run_job(Job *first, const Batch *batch, Workspace *space) {
    Job *jobs[2] = {first, first->partner};
    Scan scans[2];
    const int count = first->partner ? 2 : 1;
    for (int at = 0; at < count; at++) {
        Result *result = &jobs[at]->result;
        scans[at] = begin_scan(&jobs[at]->tensor, batch->points.buf, space->binned[at],
                               space->unit_counts, &result->row);
        result->is_finite = 1;
    }
    for (size_t start = 0; start < first->tensor.count; start += BLOCK)
        for (int at = 0; at < count; at++)
            if (jobs[at]->result.is_finite)
                jobs[at]->result.is_finite = scan_block(scans + at, start);

    for (int at = 0; at < count; at++) {
        const Tensor *tensor = &jobs[at]->tensor;
        Result *result = &jobs[at]->result;
        if (!result->is_finite) continue;
        const float *binned = end_scan(scans + at);
        result->row.units = (int64_t)tensor->units;
        if (tensor->units) unit_shares(tensor, &result->row, space->unit_counts, result->shares);
        result->row.example_spread = example_spread(tensor, NULL, batch->spread_points.buf);
        bin(binned, tensor->count <= BIN_ALL_UP_TO ? tensor->count : SAMPLE_SIZE, space, result);
    }
}

static Job *take_job(Batch *batch) {
    Job *job = NULL;
    PyThread_acquire_lock(batch->lock, WAIT_LOCK);
    while (!job && batch->next < batch->count) {
        Job *next = batch->jobs + batch->next++;
        job = (next->tensor.values && !next->is_partner) || next->digest.sample ? next : NULL;
    }
    PyThread_release_lock(batch->lock);
    return job;
}

static void close_batch(PyObject *capsule) {
    Batch *batch = PyCapsule_GetPointer(capsule, CAPSULE);
    for (Job *job = batch->jobs; job < batch->jobs + batch->count; job++) {
        PyBuffer_Release(&job->values);
        PyBuffer_Release(&job->minus);
        PyMem_Free(job->result.shares);
    }
    PyBuffer_Release(&batch->points);
    PyBuffer_Release(&batch->spread_points);
    if (batch->lock) PyThread_free_lock(batch->lock);
    PyMem_Free(batch->jobs);
    PyMem_Free(batch);
}

static int open_batch(PyObject *arguments, Batch *batch) {
    PyObject *tasks;
    if (!PyArg_ParseTuple(arguments, "O!y*y*", &PyTuple_Type, &tasks, &batch->points,
                          &batch->spread_points))
        return 0;
    if (batch->points.len != SAMPLE_SIZE * sizeof(double) ||
        batch->spread_points.len != SPREAD_POSITIONS * sizeof(double))
        return PyErr_SetString(PyExc_ValueError, "the kernel was compiled for other samples"), 0;
    batch->lock = PyThread_allocate_lock();
    batch->jobs = PyMem_Malloc(PyTuple_GET_SIZE(tasks) * sizeof(Job));
    if (!batch->lock || !batch->jobs) return PyErr_NoMemory(), 0;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(tasks); at++) {
        memset(batch->jobs + batch->count++, 0, offsetof(Job, result.counts));
        if (!open_job(PyTuple_GET_ITEM(tasks, at), batch->jobs + at)) return 0;
        find_partner(batch->jobs, at);
    }
    return 1;
}

static PyObject *prepare(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Batch *batch = PyMem_Calloc(1, sizeof *batch);
    PyObject *capsule = batch ? PyCapsule_New(batch, CAPSULE, close_batch) : PyErr_NoMemory();
    if (!capsule) PyMem_Free(batch);
    else if (!open_batch(arguments, batch)) Py_CLEAR(capsule);
    return capsule;
}

static PyObject *work(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Batch *batch = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!batch) return NULL;
    Workspace *space = PyMem_Malloc(sizeof *space);
    if (!space) return PyErr_NoMemory();
    PyThreadState *thread = PyEval_SaveThread();
    memset(space->slots, 0, sizeof space->slots);
    for (Job *job; (job = take_job(batch));)
        if (job->digest.sample) finish(&job->digest, batch->spread_points.buf, space, &job->result);
        else run_job(job, batch, space);
    PyEval_RestoreThread(thread);
    PyMem_Free(space);
    Py_RETURN_NONE;
}

static PyObject *packed(const Result *result) {
    if (!result->is_finite) Py_RETURN_NONE;
    const Row *row = &result->row;
    return Py_BuildValue("y#y#y#", (const char *)row, (Py_ssize_t)sizeof *row,
                         (const char *)result->counts,
                         (Py_ssize_t)((row->bins + row->octaves) * sizeof *result->counts),
                         result->shares ? (const char *)result->shares : "",
                         (Py_ssize_t)(3 * row->units));
}

static PyObject *results(PyObject *Py_UNUSED(module), PyObject *capsule) {
    const Batch *batch = PyCapsule_GetPointer(capsule, CAPSULE);
    PyObject *all = batch ? PyList_New(batch->count) : NULL;
    for (Py_ssize_t at = 0; all && at < batch->count; at++) {
        PyObject *one = packed(&batch->jobs[at].result);
        if (one) PyList_SET_ITEM(all, at, one);
        else Py_CLEAR(all);
    }
    return all;
}

static PyMethodDef methods[] = {{"prepare", prepare, METH_VARARGS, NULL},
                                {"work", work, METH_O, NULL},
                                {"results", results, METH_O, NULL},
                                {NULL, NULL, 0, NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&module); }
