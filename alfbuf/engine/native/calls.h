/* The functions behind the engine's Python methods: `call_append` is the method `append`, and so
 * on. engine/interface.py describes the arguments of the main ones, and _host.pyi those of the
 * rest. Each returns the int that Python gets, which for most is a Status, or else RAISED. */
#pragma once

/* append.c */
int call_append(Binding *binding, Scratch *scratch, PyObject *record, PyObject *env_ids,
                PyObject *mode, PyObject *final, PyObject *priorities, PyObject *extents);

/* sample.c */
int call_sample(Binding *binding, Scratch *scratch, PyObject *prepared, PyObject *anchor_infos,
                PyObject *row_infos, PyObject *outputs, PyObject *mode);
int call_read(Binding *binding, Scratch *scratch, PyObject *prepared, PyObject *anchor_infos,
              PyObject *row_infos, PyObject *outputs, PyObject *mode);
int call_draw(Binding *binding, Scratch *scratch, PyObject *prepared, PyObject *anchor_infos,
              PyObject *mode);

/* anchor_caches.c */
int call_update(Binding *binding, Scratch *scratch, PyObject *env_ids, PyObject *positions,
                PyObject *priorities, PyObject *mode);

/* queue.c */
int call_take(Binding *binding, Scratch *scratch, PyObject *count, PyObject *outputs);

/* fill.c */
int call_copy_rows(Binding *binding, Scratch *scratch, PyObject *leaf_list, PyObject *env_ids,
                   PyObject *positions, PyObject *outputs, PyObject *edits);

/* byte_reads.c */
int call_copy_values(Binding *binding, Scratch *scratch, PyObject *leaf_list, PyObject *handles,
                     PyObject *outputs, PyObject *env_ids, PyObject *positions, PyObject *edits);

/* anchors.c */
int call_find_intervals(Binding *binding, Scratch *scratch, PyObject *rule, PyObject *low_array,
                        PyObject *high_array);
int call_count_anchors(Binding *binding, Scratch *scratch, PyObject *rule, PyObject *count_array);
int call_test_anchors(Binding *binding, Scratch *scratch, PyObject *rule, PyObject *env_array,
                      PyObject *position_array, PyObject *valid_array);
int call_find_ranks(Binding *binding, Scratch *scratch, PyObject *rule, PyObject *env_array,
                    PyObject *rank_array, PyObject *position_array);
int call_locate_rows(Binding *binding, Scratch *scratch, PyObject *env_array,
                     PyObject *position_array, PyObject *row_info_array);
int call_take_key(Binding *binding, Scratch *scratch, PyObject *key_array);

/* passes.c */
int call_find_runs(Binding *binding, Scratch *scratch, PyObject *rule, PyObject *row_runs,
                   PyObject *by_episode, PyObject *found_runs);
int call_locate_numbers(Binding *binding, Scratch *scratch, PyObject *run_array,
                        PyObject *stride_object, PyObject *number_array, PyObject *env_array);
int call_shuffle_numbers(Binding *binding, Scratch *scratch, PyObject *key_object,
                         PyObject *limit_object, PyObject *number_array);

/* online.c */
int call_take_new(Binding *binding, Scratch *scratch, PyObject *prepared, PyObject *anchor_infos);

/* moments.c */
int call_find_statistics(Binding *binding, Scratch *scratch, PyObject *moments_array,
                         PyObject *means, PyObject *stds);

/* goals.c */
int call_choose_goals(Binding *binding, Scratch *scratch, PyObject *prepared,
                      PyObject *anchor_infos, PyObject *row_info_array);
int call_relabels_terminated(Binding *binding, Scratch *scratch, PyObject *row_info_array);
int call_put_rewards(Binding *binding, Scratch *scratch, PyObject *row_info_array,
                     PyObject *given_rewards, PyObject *leaf_object, PyObject *output_array,
                     PyObject *limit_object, PyObject *gamma_object);
