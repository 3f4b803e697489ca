import Forkback.Model.Files

namespace Forkback

theorem overlay_eq_none {layer : Layer} {below : Files} {p : Path}
    (unnamed : p ∉ layer.map Change.path) (absent : below p = none) :
    overlay layer below p = none := by
  induction layer with
  | nil => exact absent
  | cons change rest ih => cases change <;> simp_all [overlay, Change.path]

theorem visible_eq_none {stack : Stack} {p : Path} (unnamed : p ∉ paths stack) :
    visible stack p = none := by
  rw [paths, List.mem_eraseDups] at unnamed
  induction stack with
  | nil => rfl
  | cons top below ih =>
    rw [List.flatten_cons, List.map_append, List.mem_append, not_or] at unnamed
    exact overlay_eq_none unnamed.1 (ih unnamed.2)

theorem overlay_difference {among : List Path} {old new : Files}
    (covers : ∀ p, p ∉ among → old p = new p) :
    overlay (difference among old new) old = new := by
  funext p
  have sets (written : List Path) :
      overlay (written.map fun q => .set q (new q)) old p =
        if p ∈ written then new p else old p := by
    induction written <;> grind [overlay]
  grind [difference]

theorem visible_flatten (count : Nat) (stack : Stack) :
    visible (flatten count stack) = visible stack :=
  overlay_difference fun p unnamed => by grind [visible_eq_none]

theorem visible_push (layer : Layer) (stack : Stack) :
    visible (push layer stack) = overlay layer (visible stack) := by
  unfold push
  split
  · rfl
  · exact visible_flatten ..

theorem mergeLayer_of_disjoint {base ours theirs : Stack}
    (disjoint : Disjoint (visible base) (visible ours) (visible theirs)) :
    ∃ layer, mergeLayer base ours theirs = some layer ∧
      overlay layer (visible ours) = combine (visible base) (visible ours) (visible theirs) := by
  refine ⟨_, if_neg ?_, overlay_difference ?_⟩
  · grind [Disjoint]
  · grind [combine, visible_eq_none]

theorem combine_comm {base one other : Files} (disjoint : Disjoint base one other) :
    combine base one other = combine base other one := by
  funext p
  grind [combine, Disjoint]

end Forkback
