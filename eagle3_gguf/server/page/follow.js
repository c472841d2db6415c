// Keeps the end of a scrolling element in view, until the reader scrolls up.

// Returns a function that goes to the end and follows again. `content` is what grows inside `scroller`.
export function followEnd(scroller, content) {
  let following = true, lastTop = 0;

  // Only a move upwards stops the following. Being far from the end does not, since a taller message box or a
  // burst of text also causes that.
  function noteScroll() {
    if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 4) following = true;
    else if (scroller.scrollTop < lastTop) following = false;
    lastTop = scroller.scrollTop;
  }

  function goToEnd() {
    following = true;
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }

  scroller.addEventListener("scroll", noteScroll);
  scroller.addEventListener("click", ({ target }) => {
    if (target.matches("details:not([open]) > summary")) following = false;  // Its start is what the reader wants.
  });
  const observer = new ResizeObserver(() => following && goToEnd());
  observer.observe(scroller);
  observer.observe(content);
  return goToEnd;
}
